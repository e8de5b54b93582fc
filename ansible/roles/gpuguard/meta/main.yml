---
galaxy_info:
  role_name: gpuguard
  namespace: gpuguard
  author: The gpuguard authors
  description: Keeps each ssh login to the GPUs of its owner's job
  license: MIT OR Apache-2.0
  min_ansible_version: "2.14"
dependencies: []
