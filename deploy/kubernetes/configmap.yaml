# Applying a change to this resizes the running cluster, once the kubelet has updated the file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: twinpool-blue
data:
  twinpool.yaml: |
    model: meta-llama/Llama-3.3-70B-Instruct
    server:
      host: 0.0.0.0
      port: 8000
      served_model_name: default  # clients keep this name when the model changes
      shutdown_grace_s: 120
    cluster: {ray_address: auto, can_grow: true}
    slo: {ttft_ms: 1000, ttft_ms_per_token: 0.4, itl_ms: 80}
    pools:
      prefill: {min_replicas: 1, max_replicas: 4, tensor_parallel_size: 4, accelerator_type: H100}
      decode: {min_replicas: 1, max_replicas: 6, tensor_parallel_size: 4, accelerator_type: H100}
    autoscaler:
      max_gpus: 32  # all that the worker groups can give
      downscale_delay_s: 900  # a worker takes minutes to get back
    router: {replicas: 2, worker_wait_s: 900}
    engine: {device: cuda, max_model_len: 131072}
