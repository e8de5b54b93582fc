---
- name: Make the directory for the settings
  ansible.builtin.file:
    path: /etc/gpuguard
    state: directory
    mode: "0755"

- name: Read the lines that setup keeps in the settings
  ansible.builtin.command:
    argv: [sed, -n, "/^# BEGIN gpuguard/,/^# END gpuguard/p", /etc/gpuguard/gpuguard.toml]
  check_mode: false
  register: gpuguard_setups_lines
  changed_when: false
  failed_when: false

- name: Write gpuguard.toml
  ansible.builtin.template:
    src: gpuguard.toml.j2
    dest: /etc/gpuguard/gpuguard.toml
    owner: root
    group: root
    mode: "0644"
    validate: /usr/bin/gpuguard check-settings %s
