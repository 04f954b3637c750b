# Serves a store on a running Ray cluster:  serve run cluster/serve.yaml
proxy_location: HeadOnly
http_options:
  # Serve's own default is every interface. Any host but loopback needs EXPERTGATE_API_KEY
  # in the cluster's environment.
  host: 127.0.0.1
  port: 8000
applications:
  - name: ensemble
    route_prefix: /
    import_path: orchestrator.serving.app:build
    args:
      store: /srv/ensemble  # an absolute path that every node can read
