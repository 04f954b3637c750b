# Learns one task on a cluster of its own, which then goes.
# Fill in each value in capitals. docs/cluster.md describes the Secret.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: expert-gate-learn
spec:
  entrypoint: expertgate learn s3://BUCKET/data/TASK --store s3://BUCKET/ensemble --workers 2
  shutdownAfterJobFinishes: true
  backoffLimit: 2  # another try resumes from the last checkpoint
  rayClusterSpec:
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
