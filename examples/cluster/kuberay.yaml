# agent.toml on two pods with 8 GPUs each. It has not been run.
#
#   kubectl apply -f examples/cluster/kuberay.yaml
#
# It needs the KubeRay operator; an image with Reinforge, ray[default], vLLM and your agent's
# libraries; and a ReadWriteMany volume that holds the examples and takes the run folder.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: reinforge-agent
spec:
  entrypoint: >-
    reinforge train /shared/examples/cluster/agent.toml --out /shared/runs/agent --resume
    --set cluster.address=auto --set cluster.gpus=16
    --set cluster.learners=8 --set cluster.samplers=8
  backoffLimit: 2 # a retry gets a new cluster, and goes on from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec: # the controller runs here, and needs no GPU
      rayStartParams:
        num-cpus: "0" # no worker is placed beside it
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/reinforge:latest
              env: &env
                - { name: HF_HOME, value: /shared/huggingface }
                - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
              resources:
                limits: { cpu: "8", memory: 64Gi }
              volumeMounts: &mounts
                - { name: shared, mountPath: /shared }
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: { claimName: reinforge }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: { cpu: "64", memory: 768Gi, nvidia.com/gpu: "8" }
                volumeMounts: *mounts
            volumes: *volumes
