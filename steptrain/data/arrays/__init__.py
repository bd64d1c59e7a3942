"""Arrays in IDX, npy and npz files."""
