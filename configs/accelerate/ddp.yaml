# Every GPU holds both models whole. For up to about 2 billion parameters on 80 GB.
# For other sizes of job, give --num_processes (all GPUs) and --num_machines to the launcher.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
