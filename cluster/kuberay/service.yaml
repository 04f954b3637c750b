# Serves a store inside the Kubernetes cluster, at expert-gate-serve-svc:8000.
# Fill in each value in capitals. docs/cluster.md describes the Secret.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: expert-gate
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0  # the pod's own addresses; refused unless the Secret has EXPERTGATE_API_KEY
      port: 8000
      request_timeout_s: 65
    applications:
      - name: ensemble
        route_prefix: /
        import_path: orchestrator.serving.app:build
        args:
          store: s3://BUCKET/ensemble
          max_replicas: 4
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/expert-gate
              envFrom: [{secretRef: {name: expert-gate}}]
              resources:
                requests: {cpu: 4, memory: 16Gi}
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: REGISTRY/expert-gate
                envFrom: [{secretRef: {name: expert-gate}}]
                resources:
                  requests: {cpu: 6, memory: 24Gi, nvidia.com/gpu: 1}
                  limits: {cpu: 6, memory: 24Gi, nvidia.com/gpu: 1}
