//! The hook's events, `qstat -f`, and the names of claims.
#![no_main]

use gpuguard_pbs::claim::Claim;
use gpuguard_pbs::event::{Event, seconds};
use gpuguard_pbs::queue;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (queue::parse(text), Claim::parse(text), seconds(text));
    let _ = Event::parse("hook_execjob_launch_x_1.in", text);
    let (vnodes, hosts) = text.split_once('\n').unwrap_or((text, ""));
    let (exec_vnode, exec_host2) = (vnodes.into(), hosts.into());
    let event = Event { exec_vnode, exec_host2, node: "n1".into(), ..Event::default() };
    let _ = (event.gpus_promised(), event.spans_nodes());
});
