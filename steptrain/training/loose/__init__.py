"""Loose state: what users' code keeps in plain attributes, where no state_dict sees it. tracker.py is the way in."""
