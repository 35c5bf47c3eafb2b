# Both models, the gradients and the optimizer are sharded over all GPUs, a layer to a unit.
# For other sizes of job, give --num_processes (all GPUs) and --num_machines to the launcher.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
mixed_precision: bf16
num_machines: 1
num_processes: 8
