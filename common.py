"""What the scripts and notebooks share: the guard, the set targets, the flip rates and calibration."""

GUARD = "granite-guardian-3.1-2b"  # edit this, or pass --guard; `03_score.py --list-guards` prints the names
