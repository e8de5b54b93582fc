---
- name: Refuse an unknown state
  ansible.builtin.assert:
    that: gpuguard_state in ["present", "absent"]
    quiet: true

- name: Install and set up gpuguard
  ansible.builtin.include_tasks: present.yml
  when: gpuguard_state == "present"

- name: Remove gpuguard, which undoes its setup
  ansible.builtin.package:
    name: gpuguard
    state: absent
  when: gpuguard_state == "absent"
