"""The original programs' configs, pickles, snapshots and protocols. Training on your own data needs none of them."""
