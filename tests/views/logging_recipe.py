"""A recipe that logs under awkward names and has further splits. Epoch 10 ends at batch 50, so two rows share that."""

MARKUP = "<img src=x onerror=alert(1)>,=1"
PAGE = b"<script>alert(1)</script>"
LOGGING = f"""
    class Mine(Base):
        def build_datasets(self):
            further = {{"val_hard": points(8, 3), "test": points(16, 4), "test_easy": points(8, 5)}}
            return super().build_datasets() | further

        def shift(self, model):
            self.log("loss", self.progress.batch)
            self.log("never", float("nan"))
            return 0.0

        def on_epoch_end(self, model, metrics):
            self.log("lr", -self.progress.batch)
            self.log({MARKUP!r}, 7)
            self.log_image({MARKUP!r}, torch.rand(3, 8, 5 + self.progress.epoch))
            with open("page.html", "wb") as page:
                page.write({PAGE!r})
            self.log_file("report", "page.html")
"""
# It ends within epoch 11, at a row of the kind `validation`.
LENGTH = {"batches": 52}
BY_EPOCH = [(batch, batch - 3.0) for batch in range(5, 51, 5)] + [(52, 50.5)]
"""The mean of the batch numbers, from 0, in each epoch so far."""
