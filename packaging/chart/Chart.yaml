apiVersion: v2
name: vmfork
description: A fleet of vmfork hosts, one on each chosen node
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
