---
# "present" or "absent". Removal undoes setup.
gpuguard_state: present
# A .deb or .rpm on the machine that runs Ansible. Without one, the node's repositories are used.
gpuguard_package_file: ""
# The keys of gpuguard.toml. With none, the node's own file is left alone.
gpuguard_settings: {}
# "force-command", "pam" or "audit". Without one, setup chooses.
gpuguard_mode: ""
# "slurm" or "pbs". Without one, setup finds it.
gpuguard_scheduler: ""
# For a node's image, in which nothing runs.
gpuguard_offline: false
