# A tiny LanczosNet on the synthetic folder beside this file. Paths start at the repository root.
# Started from the weights in LanczosNet.npz, this run gives the numbers in runner.npz.
exp_name: tiny_lanczos_net
exp_dir: exp/tiny_lanczos_net
runner: QM8Runner
seed: 7
use_gpu: false
gpus: [0]

dataset:
  name: synthetic
  loader_name: QM8Data
  data_path: tests/golden/graph/preprocessed
  meta_data_path: tests/golden/graph/preprocessed/QM8_meta.p
  num_atom: 70
  num_bond_type: 6

model:
  name: LanczosNet
  input_dim: 6
  hidden_dim: [8, 7]
  num_layer: 2
  output_dim: 3
  short_diffusion_dist: [1, 3]
  long_diffusion_dist: [2, 5, 7]
  num_eig_vec: 8
  spectral_filter_kind: MLP
  output_func: MLP        # accepted, has no effect
  loss: MSE

train:
  optimizer: Adam
  lr: 2.0e-3
  wd: 1.0e-4
  momentum: 0.9           # read by SGD only
  lr_decay: 0.1
  lr_decay_steps: [3]
  max_epoch: 5
  batch_size: 4
  shuffle: false
  num_workers: 0
  valid_epoch: 1
  snapshot_epoch: 2
  display_iter: 1
  is_resume: false
  resume_model: None      # YAML reads this as a string; it means "not set"

test:
  batch_size: 2
  num_workers: 0
  test_model:
