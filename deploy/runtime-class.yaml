apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: agentbox
# The name of the runtime's table in containerd's configuration.
handler: agentbox
scheduling:
  nodeSelector:
    agentbox.io/runtime: "true"
