# An autoscaling GPU cluster for Tuneyard. docs/clusters.md makes the image and the two secrets.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tuneyard
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    envFrom:
      - secretRef: {name: tuneyard-ray}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # The head runs the driver, and no trials.
    template:
      spec:
        containers:
          - name: ray-head
            image: registry.example.com/tuneyard:latest
            envFrom:
              - secretRef: {name: tuneyard-ray}
              - secretRef: {name: tuneyard-s3}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: registry.example.com/tuneyard:latest
              # KubeRay's init container needs the token too, and is given env but not envFrom.
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: tuneyard-ray, key: RAY_AUTH_TOKEN}}
              envFrom:
                - secretRef: {name: tuneyard-s3}
              resources:
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "2"}
