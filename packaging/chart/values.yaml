# Required: an image that you built from the repository's Dockerfile.
image: ""
imagePullSecrets: []

# Required: s3://bucket/prefix
remote: ""

# A Secret with VMFORK_DATABASE and VMFORK_API_KEY. Its other keys, such as AWS_ACCESS_KEY_ID, become variables too.
secret: vmfork

# More variables, such as AWS_REGION and AWS_ENDPOINT_URL.
env: {}

# More options for "vmfork serve", such as [--capacity, 512G, --domain, box.example.com].
args: []

# A directory of the node, for the store and the cache of the bucket.
storePath: /var/lib/vmfork

# How long a pod may take to move its sandboxes. Those that it has not moved by then are lost.
drainSeconds: 1800

service:
  type: ClusterIP
  port: 8420

# The nodes need KVM.
nodeSelector:
  kubernetes.io/arch: amd64
  vmfork/host: "true"
tolerations: []

# The sandboxes run inside the pod, so these cover them.
resources: {}
