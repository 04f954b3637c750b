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
          gpus: 0.6  # given, so that it is refused if no GPU can be had; over half is one to a GPU
          max_replicas: 4
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", num-gpus: "0"}  # so that no training runs here
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/expert-gate
              env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]  # it has asked for no GPU
              envFrom: [{secretRef: {name: expert-gate}}]
              resources:
                requests: {cpu: 4, memory: 16Gi}
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: REGISTRY/expert-gate
                envFrom: [{secretRef: {name: expert-gate}}]
                resources:
                  requests: {cpu: 6, memory: 24Gi, nvidia.com/gpu: 1}
                  limits: {cpu: 6, memory: 24Gi, nvidia.com/gpu: 1}
