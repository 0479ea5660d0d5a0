//! Captured graphs, and their replay.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use super::context::{Context, Object, current};
use super::order::Clock;
use super::stream::using;
use super::timeline::timeline;
use super::work::{Refusal, Work};
use super::{Handle, Out, Outcome, ensure, entry, give, new_handle};
use crate::memory::lock;

const AUTO_FREE_ON_LAUNCH: u64 = 1;
const USE_NODE_PRIORITY: u64 = 8;

pub struct Node {
    pub work: Work,
    /// The nodes that were captured on one stream form a branch.
    pub stream: Handle,
    /// All of them come earlier in the list.
    pub dependencies: BTreeSet<usize>,
}

pub struct Graph {
    nodes: Vec<Node>,
    handles: Vec<Handle>,
}

impl Graph {
    pub fn new(nodes: Vec<Node>) -> Self {
        Self { handles: nodes.iter().map(|_| new_handle()).collect(), nodes }
    }
}

pub struct Executable {
    graph: Arc<Graph>,
    frees_on_launch: bool,
    /// The queue of each branch.
    queues: HashMap<Handle, Handle>,
    /// A launch is ordered after the one before.
    last_launch: Mutex<Clock>,
}

impl Executable {
    /// Deals with what the last launch allocated and nobody has freed.
    fn clear_allocations(&self, context: &Context) -> Outcome {
        for node in &self.graph.nodes {
            if let Work::Allocate { address, .. } = node.work
                && context.memory.snapshot().find(address, 1).is_some()
            {
                ensure(
                    self.frees_on_launch,
                    "an allocation of the graph's last launch is not freed",
                )?;
                context.memory.free(address);
            }
        }
        Ok(())
    }

    /// Returns the point after all the nodes.
    fn replay(&self, context: &Context, mut start: Clock) -> Outcome<Clock> {
        start.join(&lock(&self.last_launch));
        let (mut clocks, mut end) = (Vec::<Clock>::new(), start.clone());
        for (index, Node { work, stream, dependencies }) in self.graph.nodes.iter().enumerate() {
            let name = format!("{work} in node {index} of a graph");
            let footprint = match work.run(context) {
                Ok(footprint) => footprint,
                Err(Refusal::Status(status)) => return Err(status),
                Err(Refusal::Fault(kind, detail)) => {
                    context.report(kind, &format!("{name}: {detail}"));
                    break;
                }
            };
            let mut clock = start.clone();
            dependencies.iter().for_each(|&earlier| clock.join(&clocks[earlier]));
            timeline().add(context, self.queues[stream], &mut clock, name, footprint);
            end.join(&clock);
            clocks.push(clock);
        }
        lock(&self.last_launch).clone_from(&end);
        Ok(end)
    }
}

fn graph_named(handle: Handle) -> Outcome<Arc<Graph>> {
    current()?.with(handle, |object| match object {
        Object::Graph(graph) => Some(graph.clone()),
        _ => None,
    })
}

fn executable_named(handle: Handle) -> Outcome<Arc<Executable>> {
    current()?.with(handle, |object| match object {
        Object::Executable(executable) => Some(executable.clone()),
        _ => None,
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(handle: Out<Handle>, graph: Handle, flags: u64) -> u32 {
    entry(|| {
        ensure(
            flags & !(AUTO_FREE_ON_LAUNCH | USE_NODE_PRIORITY) == 0,
            "these flags are not emulated",
        )?;
        let graph = graph_named(graph)?;
        let executable = Executable {
            queues: graph.nodes.iter().map(|node| (node.stream, new_handle())).collect(),
            graph,
            frees_on_launch: flags & AUTO_FREE_ON_LAUNCH != 0,
            last_launch: Mutex::default(),
        };
        give(handle, current()?.add(Object::Executable(Arc::new(executable))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> u32 {
    entry(|| {
        let executable = executable_named(executable)?;
        let (context, key, start) = using(stream, |timeline, context, key| {
            timeline.check_not_capturing(key, "cuGraphLaunch")?;
            Ok((context, key, timeline.tail(key)?))
        })?;
        executable.clear_allocations(context)?;
        let end = executable.replay(context, start)?;
        timeline().stream(key).map(|stream| stream.clock.join(&end))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize) -> u32 {
    entry(|| {
        let handles = &graph_named(graph)?.handles;
        ensure(!count.is_null(), "a result pointer is null")?;
        // SAFETY: where there is a list, the count gives its length.
        unsafe {
            let room = if nodes.is_null() { None } else { Some(count.read()) };
            for index in 0..room.unwrap_or(0) {
                nodes.add(index).write(handles.get(index).copied().unwrap_or(0));
            }
            count.write(handles.len().min(room.unwrap_or(usize::MAX)));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> u32 {
    entry(|| graph_named(graph).and_then(|_| current()).map(|context| context.remove(graph)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(handle: Handle) -> u32 {
    entry(|| executable_named(handle).and_then(|_| current()).map(|context| context.remove(handle)))
}
