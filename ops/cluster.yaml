# `ray up ops/cluster.yaml`: GPU machines that you already have. See README.md beside this file.
cluster_name: egolap

provider:
  type: local
  head_ip: YOUR_HEAD
  worker_ips: [YOUR_WORKER_1, YOUR_WORKER_2]

auth:
  ssh_user: YOUR_USER

file_mounts:
  ~/egolap-dist: dist  # made by `pip wheel --no-deps -w dist .`
  ~/.ray/auth_token: ~/.ray/auth_token  # made by `RAY_AUTH_MODE=token ray get-auth-token --generate`

setup_commands:
  - pip install ~/egolap-dist/egolap-*.whl "jax[cuda12]" "ray[default]"

head_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
