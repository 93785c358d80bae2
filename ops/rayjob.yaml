# GRPO on GKE: a TPU v6e learner on 8 hosts of 4 chips, and 24 GPU samplers. See README.md beside this file.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: egolap-grpo
spec:
  entrypoint: >-
    egolap grpo paper --data /data/set --init gs://YOUR_BUCKET/sft --out gs://YOUR_BUCKET/rl
    learner.hosts=8 fleet.actors=24 cluster.start_seconds=1800
  backoffLimit: 5  # each retry resumes from the newest checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600  # time to read the pods' logs
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true  # the job is submitted once the first replicas are ready, and asks for its samplers
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: egolap
          containers:
            - name: head
              image: YOUR_REGISTRY/egolap:cpu
              env:
                - { name: RAY_JOB_STOP_WAIT_TIME_S, value: "900" }  # time to save; by default `ray job stop` kills after 3 s
              resources:
                limits: { cpu: "16", memory: 128Gi }
              volumeMounts:
                - { name: data, mountPath: /data, readOnly: true }
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: egolap-data }
    workerGroupSpecs:
      - groupName: learner
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        numOfHosts: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: egolap
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
              cloud.google.com/gke-tpu-topology: 4x8
            containers:
              - name: learner
                image: YOUR_REGISTRY/egolap:tpu
                securityContext: { runAsUser: 0 }  # as in KubeRay's own v6e samples
                resources:
                  limits: { cpu: "32", memory: 256Gi, google.com/tpu: "4" }
      - groupName: samplers
        replicas: 0
        minReplicas: 0
        maxReplicas: 24
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: egolap
            nodeSelector:
              cloud.google.com/gke-accelerator: nvidia-h100-80gb
            containers:
              - name: sampler
                image: YOUR_REGISTRY/egolap:gpu
                resources:
                  limits: { cpu: "8", memory: 96Gi, nvidia.com/gpu: "1" }
