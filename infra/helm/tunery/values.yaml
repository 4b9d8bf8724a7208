# Build both with `make images`, and push them where the cluster can pull them.
images:
  server: ""
  workload: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
  python: python

# A Secret that you make first. It holds TUNERY_DATABASE_URL, TUNERY_ADMIN_KEY and TUNERY_SECRET_KEY, and where they
# are needed AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, HF_TOKEN and the TUNERY_STRIPE_* settings.
# Workloads never see it.
existingSecret: ""

blobs:
  url: "" # s3://bucket/prefix
  endpoint: "" # for a store other than AWS
  region: us-east-1

engine: vllm
# For models on the `cpu` profile. The image's vLLM is built for CUDA, and cannot start without a GPU.
cpuEngine: embedded

# Any other of the server's settings, by its variable's name.
settings:
  TUNERY_COLD_START_SECONDS: "600"
  TUNERY_HEARTBEAT_TIMEOUT_SECONDS: "90" # longer than the cluster takes to notice a lost node, which costs no retry
  TUNERY_MAX_LORA_RANK: "64" # up to 256, which leaves a shared pool less memory for its KV cache
  TUNERY_MAX_RUNNING_JOBS: "8" # replicas of training pools. Keep it to as many as training can get the GPUs for
  TUNERY_MAX_JOBS_PER_REPLICA: "8"
  TUNERY_TRAINING_POOL_IDLE_SECONDS: "300" # how long a replica with no jobs may hold its GPUs, which no tenant pays for

# Every replica answers every route and runs the reconcilers.
api:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 8Gi} # estimates, previews and audits read their files here
  serviceAccountAnnotations: {} # for a cloud's workload identity
  clusterIP: "" # set it where pods have no DNS

# These take only chat and completions, and have no rights in the cluster. With 0, the API takes those too.
gateway:
  replicas: 2
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}

# For both of those.
drainSeconds: 300
nodeSelector: {}
tolerations: []

# Base weights, and what vLLM compiles. Servers and workloads share it, so it must be ReadWriteMany on more than one node.
modelCache:
  existingClaim: ""
  storageClassName: ""
  size: 200Gi
  accessMode: ReadWriteMany

# A base model uses the placement named after its hardware profile, unless its catalog entry names another.
# Its training pools, merges and serving pools run there.
# `utility` is for checking jobs, jobs' runners, evaluations, and the graders that tenants try or audit.
# Set one to null to remove it.
placements:
  gpu:
    gpus: 1 # of each pod. A training pool's replica gets them all, and its jobs pay for them all
    # Each card's memory, as in 24G or 80Gi, by which jobs and deployments that cannot fit are refused at creation.
    # `tunery doctor` gives the value.
    # gpuMemory: 80G
    cpu: 4
    memory: 48Gi
    sharedMemory: 8Gi
    disk: 60Gi # for checkpoints, adapters and merged weights. The jobs on a shared replica divide it equally
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  # Eight cards, for models such as Qwen3-32B. Add a model to it with `tunery models add ID --placement large`.
  # large:
  #   gpus: 8
  #   gpuMemory: 80G
  #   cpu: 32
  #   memory: 384Gi # of each pod, for all its processes and its shared memory
  #   sharedMemory: 32Gi # through which NCCL and vLLM connect a pod's GPUs
  #   disk: 200Gi
  #   tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  #   serving: {gpus: 2, cpu: 8, memory: 96Gi}
  #   training:
  #     nodes: 1 # the pods of each replica. More than one want Kueue: see `roles`
  #     samplerGpus: 4 # how many of all their GPUs only sample. By default the memory plan chooses
  #     samplerReplicas: 2 # how many copies of the model those hold. By default, as many as fit
  #     alwaysShard: false # whether the learner shards a model that would fit on one GPU
  #     extraResources: {} # from other device plugins, as in rdma/hca: 1
  cpu: {cpu: 2, memory: 8Gi, disk: 10Gi}
  utility:
    cpu: 500m
    memory: 4Gi
    disk: 5Gi
    # A job's runner runs its graders and environments, and has its files and a checkpoint on disk. It gets no GPU.
    training: {cpu: 1, disk: 20Gi}

# Labels go on both the Job or Deployment and its pod, as in kueue.x-k8s.io/queue-name.
# `training` is for training pools and merges, which hold GPUs. Jobs' runners are `utility`.
roles:
  training: {labels: {}, priorityClassName: ""}
  serving: {labels: {}, priorityClassName: ""}
  utility: {labels: {}, priorityClassName: ""}

# Makes classes by which the servers outrank serving, and serving outranks training. A role that names one keeps it.
priorityClasses: true

workloads:
  graceSeconds: 120 # to save a checkpoint, or finish answers, when a pod is taken away
  gatherSeconds: 300 # without Kueue, how long some of a replica's pods may hold their nodes while others have none
  env: [] # NCCL's variables, for example

# For every pod.
extraVolumes: []
extraVolumeMounts: []

networkPolicies:
  enabled: true
  # If a placement has several nodes, the API may create NetworkPolicies. This limits them to one replica's own pods,
  # with a ValidatingAdmissionPolicy, which belongs to the whole cluster.
  admissionPolicy: true
  # Who may reach the private port, with its admin routes and metrics, besides workloads. `kubectl port-forward` can.
  privateFrom: []
  # Where workloads may send DNS queries. With a cache on each node, add its ipBlock.
  dnsTo: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]

ingress:
  enabled: false
  className: nginx
  host: ""
  tlsSecret: ""
  # These are ingress-nginx's. With another controller, give its own for the same effect.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 2050m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "900"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "900"
