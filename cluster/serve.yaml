# Serves a store on a running Ray cluster, with either of:
#   serve run cluster/serve.yaml
#   serve deploy cluster/serve.yaml
proxy_location: HeadOnly
http_options:
  # Serve's own default is every interface. Any host but loopback needs EXPERTGATE_API_KEY
  # in the environment that the cluster's nodes were started in.
  host: 127.0.0.1
  port: 8000
  request_timeout_s: 65  # a little over `timeout`, for requests that no replica takes
applications:
  - name: ensemble
    route_prefix: /
    import_path: orchestrator.serving.app:build
    args:  # docs/serving.md lists them all
      store: /srv/ensemble  # s3://..., gs://..., or an absolute path that every node can read
      replicas: 1
      cache_mb: 2048
      timeout: 60
