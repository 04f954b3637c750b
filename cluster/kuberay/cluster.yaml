# A cluster to submit jobs to.
# Fill in each value in capitals. docs/cluster.md describes the Secret.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: expert-gate
spec:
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
