#!/bin/bash
# Installs the Helm chart on a real API server, which has no node and so runs no pod.
# It needs root, and helm, kubectl, kube-apiserver, etcd and openssl on PATH.
set -euo pipefail

# Nothing in it can reach a network, and all of it ends with this script.
[[ ${1:-} == inside ]] || exec unshare --net --pid --fork --kill-child bash "$0" inside
chart=$(realpath "$(dirname "$0")/../packaging/chart")
HOME=$(mktemp -d)
trap 'rm -rf "$HOME"' EXIT
cd "$HOME"
export KUBECONFIG=$HOME/config
ip link set lo up

token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens
openssl genrsa -out key.pem 2>/dev/null
etcd --data-dir etcd >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --token-auth-file tokens --allow-privileged \
  --bind-address 127.0.0.1 --advertise-address 192.0.2.1 --service-cluster-ip-range 10.0.0.0/24 \
  --service-account-issuer test --service-account-key-file key.pem --service-account-signing-key-file key.pem \
  >server.log 2>&1 &
{
  kubectl config set-cluster test --server https://127.0.0.1:6443 --certificate-authority "$HOME/certs/apiserver.crt"
  kubectl config set-credentials test --token "$token"
  kubectl config set-context test --cluster test --user test
  kubectl config use-context test
} >/dev/null
until kubectl get --raw /readyz >/dev/null 2>&1; do
  ((SECONDS < 300)) || { tail server.log; exit 1; }
  sleep 1
done

values=(--set image=vmfork:test --set remote=s3://bucket/fleet --set env.AWS_REGION=test --set 'args={--pool,8}')
helm lint --strict "$chart" "${values[@]}"
helm template vmfork "$chart" "${values[@]}" | kubectl apply --dry-run=server --validate=strict -f -
helm install vmfork "$chart" "${values[@]}"
kubectl get daemonset/vmfork service/vmfork
