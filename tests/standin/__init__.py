"""A stand-in for two GPUs: tensors that say they are on cuda:N, and compute on the CPU.

Torch's own autocast and DataParallel code run on them. As CUDA does, they refuse mixed devices and `.numpy()`. This
shows wrong devices, wrong precision and needless waiting. It says nothing of speed, memory, cuDNN or NCCL.

It patches private parts of the pinned torch, so it lives in a process of its own: see `server.py`.
"""
