"""What the trainers share, as plain functions that a script calls.

The files in this folder are the core, which every trainer needs. Each subfolder is for one kind of data, except for
`tables` (files to columns), `kernels` (quicker forms of torch operations) and `upstream` (the originals' files).
"""
