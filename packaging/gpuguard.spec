# ci/package defines the version, and the stage that make install-built has filled.

# A payload that RHEL 8 reads, of the staged files exactly as they are.
%define _binary_payload w6.gzdio
%define _build_id_links none
%define __os_install_post %{nil}

Name: gpuguard
Version: %{version}
Release: 1
Summary: Keeps each ssh login to the GPUs of its owner's Slurm or PBS job
License: MIT OR Apache-2.0
AutoReqProv: no
Requires: glibc >= 2.28, pam
Recommends: /usr/bin/script

%description
An ssh login to a compute node lands inside its owner's job, where the kernel
lets it open that job's GPUs and no others. Installing enables nothing: run
"gpuguard setup".

%install
cp -a %{stage}/. %{buildroot}

%pre
[ ! -u /usr/bin/gpuguard-adopt ] || install -D /dev/null /var/lib/gpuguard/was-setuid

%post
# At once, since logins under ForceCommand fail without it.
! rm /var/lib/gpuguard/was-setuid 2>/dev/null || chmod u+s /usr/bin/gpuguard-adopt
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true
/usr/bin/gpuguard package installed

%preun
[ "$1" != 0 ] || /usr/bin/gpuguard package removing

%postun
if [ "$1" = 0 ]; then
    if [ -e /var/lib/gpuguard/undo.json ]; then
        echo "gpuguard: setup was not undone, so users' logins may fail; install the package again, then remove it" >&2
    else
        rm -rf /var/lib/gpuguard
    fi
    [ ! -d /run/systemd/system ] || systemctl daemon-reload || true
fi

%files
%defattr(-,root,root,-)
/usr/bin/gpuguard
# It is setuid only in ForceCommand mode.
%verify(not mode) /usr/bin/gpuguard-adopt
/usr/lib/gpuguard
/usr/lib/systemd/system/gpuguard-*
/usr/lib/systemd/system/slurmd.service.d/gpuguard.conf
/usr/lib/tmpfiles.d/gpuguard.conf
/usr/lib64/security/pam_gpuguard.so
/usr/share/bash-completion/completions/gpuguard
/usr/share/doc/gpuguard
/usr/share/fish/vendor_completions.d/gpuguard.fish
/usr/share/gpuguard
/usr/share/man/man*/*
/usr/share/selinux/packages/gpuguard.cil
/usr/share/zsh/site-functions/_gpuguard
