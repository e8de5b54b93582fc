---
- name: Copy the package to the node
  ansible.builtin.copy:
    src: "{{ gpuguard_package_file }}"
    dest: /var/cache/gpuguard{{ gpuguard_package_file | splitext | last }}
    mode: "0644"
  register: gpuguard_copy

# In check mode a new file has not been copied, and has already counted as a change.
- name: Install the .deb
  ansible.builtin.apt:
    deb: /var/cache/gpuguard.deb
  when: gpuguard_package_file.endswith(".deb") and not (ansible_check_mode and gpuguard_copy is changed)

- name: Install the .rpm
  ansible.builtin.dnf:
    name: /var/cache/gpuguard.rpm
    disable_gpg_check: true
  when: gpuguard_package_file.endswith(".rpm") and not (ansible_check_mode and gpuguard_copy is changed)
