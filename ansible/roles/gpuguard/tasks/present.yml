---
- name: Install gpuguard from the node's repositories
  ansible.builtin.package:
    name: gpuguard
  when: gpuguard_package_file == ""

- name: Install gpuguard from a file
  ansible.builtin.include_tasks: from_file.yml
  when: gpuguard_package_file != ""

# In check mode it may not be, and then nothing more can be told.
- name: See whether gpuguard is there
  ansible.builtin.stat:
    path: /usr/bin/gpuguard
    get_checksum: false
  register: gpuguard_program

- name: Write the settings
  ansible.builtin.include_tasks: settings.yml
  when: gpuguard_program.stat.exists and gpuguard_settings | length > 0

- name: Run setup
  ansible.builtin.command:
    argv: >-
      {{ ["/usr/bin/gpuguard", "setup", "--json", "--check" if ansible_check_mode else "--apply"]
         + (["--mode", gpuguard_mode] if gpuguard_mode else [])
         + (["--scheduler", gpuguard_scheduler] if gpuguard_scheduler else [])
         + (["--offline"] if gpuguard_offline | bool else []) }}
  check_mode: false
  register: gpuguard_setup
  changed_when: gpuguard_setup.stdout != "" and (gpuguard_setup.stdout | from_json).changed
  failed_when: gpuguard_setup.rc > (1 if ansible_check_mode else 0)
  when: gpuguard_program.stat.exists
