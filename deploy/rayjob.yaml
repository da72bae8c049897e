# The k3 recipe on 8 nodes of 8 GPUs, with KubeRay. Not run on hardware; see docs/clusters.md.
# It needs your image with k3rl in it, and a ReadWriteMany claim named k3rl-shared.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: k3rl
spec:
  entrypoint: k3rl run k3 --out /shared/runs/k3 ray.address=auto ray.wait_seconds=1800 model.path=/shared/Kimi-K3
  # If the head is lost, a new cluster runs the same command, which goes on from the last checkpoints.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # that of your image
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # only the driver runs here
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: &image k3rl:latest
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # A RayJob needs Ray's API server, which reports even that reporting is off. This is no URL.
                - {name: RAY_USAGE_STATS_REPORT_URL, value: nowhere}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}  # time to checkpoint after `ray job stop`
                - {name: HF_HOME, value: /shared/huggingface}
              envFrom: &secrets
                - secretRef: {name: k3rl-secrets, optional: true}  # HF_TOKEN, K3RL_API_KEY and the like
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: k3rl-shared}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 8
        minReplicas: 8
        maxReplicas: 8
        rayStartParams:
          disable-usage-stats: "true"
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *secrets
                resources:
                  requests: {cpu: "96", memory: 1800Gi, nvidia.com/gpu: 8}
                  limits: {cpu: "96", memory: 1800Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
            volumes: *volumes
