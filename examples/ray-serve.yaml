# serve deploy examples/ray-serve.yaml
# Every node needs turnout[gpu,ray], and TURNOUT_API_KEY in the environment that Ray was started in.
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: turnout
    import_path: turnout.server.replicas:application
    args:
      model: Mapika/decider-4b
      device: cuda
    deployments:
      - name: Turnout
        num_replicas: 4
        ray_actor_options:
          num_cpus: 4
          num_gpus: 1
