# A RayService for KubeRay 1.5.1 or later. Build the image from the checkout, and push it to your registry:
#   docker build --build-arg EXTRA=ray --tag tokometer:ray .
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tokometer
spec:
  serveConfigV2: |
    applications:
      - name: tokometer
        import_path: tokometer.cluster.application:build
        route_prefix: /
        args:
          models: [HuggingFaceTB/SmolLM2-360M-Instruct]
          replicas: "2:8"
          threads: 4
          quantize: int8
  rayClusterConfig:
    rayVersion: "2.61.0" # the image's; KubeRay refuses authOptions without it
    authOptions:
      mode: token # Ray does not start without a token. KubeRay makes one, and gives it to every pod.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps the replicas off the head
      template:
        spec:
          containers:
            - name: head
              image: tokometer:ray
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                limits: {cpu: 2, memory: 4Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
    workerGroupSpecs:
      - groupName: replicas
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: replica
                image: tokometer:ray
                env:
                  - {name: RAY_worker_niceness, value: "0"}
                resources:
                  limits: {cpu: 4, memory: 6Gi}
