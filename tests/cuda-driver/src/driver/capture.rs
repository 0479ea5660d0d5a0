//! Stream capture, and what it forbids.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use super::context::{Object, current};
use super::graph::{Graph, Node};
use super::stream::using;
use super::timeline::{Timeline, this_thread, timeline};
use super::work::Work;
use super::{Handle, Out, Outcome, Status, ensure, entry, give, new_handle};

/// `CUstreamCaptureMode`
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// `CUstreamCaptureStatus`
const NOT_CAPTURING: u32 = 0;
const ACTIVE: u32 = 1;
const INVALIDATED: u32 = 2;

thread_local!(static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) });

pub struct Capture {
    /// The stream that began it, and must end it.
    pub origin: Handle,
    thread: Handle,
    mode: u32,
    is_invalidated: bool,
    nodes: Vec<Node>,
}

/// A place in a capture.
#[derive(Clone)]
pub struct Branch {
    pub capture: Handle,
    /// The nodes that the next one depends on.
    tips: BTreeSet<usize>,
}

impl Capture {
    fn has_unjoined_node(&self, tips: &BTreeSet<usize>) -> bool {
        let needed = self.nodes.iter().flat_map(|node| &node.dependencies).chain(tips);
        needed.collect::<BTreeSet<_>>().len() < self.nodes.len()
    }
}

impl Timeline {
    pub fn capture_of(&self, key: Handle) -> Option<Handle> {
        Some(self.streams.get(&key)?.branch.as_ref()?.capture)
    }

    /// Refuses a call, and spoils the captures that it offends.
    pub fn invalidate(
        &mut self,
        captures: impl IntoIterator<Item = Handle>,
        status: Status,
        reason: impl Display,
    ) -> Status {
        for capture in captures {
            self.captures.entry(capture).and_modify(|capture| capture.is_invalidated = true);
        }
        status.because(reason)
    }

    fn refuse_during(
        &mut self,
        captures: Vec<Handle>,
        status: Status,
        reason: impl Display,
    ) -> Outcome {
        if captures.is_empty() { Ok(()) } else { Err(self.invalidate(captures, status, reason)) }
    }

    /// If this is a legacy stream, the captures that it would wait for.
    fn captures_blocking(&self, key: Handle) -> Vec<Handle> {
        let blocking =
            self.streams.values().filter(|other| other.context == key && other.is_blocking);
        blocking.filter_map(|other| Some(other.branch.as_ref()?.capture)).collect()
    }

    fn status(&self, key: Handle) -> u32 {
        match self.capture_of(key).and_then(|capture| self.captures.get(&capture)) {
            None => NOT_CAPTURING,
            Some(capture) if capture.is_invalidated => INVALIDATED,
            Some(_) => ACTIVE,
        }
    }

    pub fn check_usable(&mut self, key: Handle) -> Outcome {
        if self.captures.is_empty() {
            return Ok(());
        }
        if self.status(key) == INVALIDATED {
            return Err(Status::CaptureInvalidated);
        }
        let reason = "the legacy stream is used while a blocking stream is capturing";
        self.refuse_during(self.captures_blocking(key), Status::CaptureImplicit, reason)
    }

    pub fn check_not_capturing(&mut self, key: Handle, call: &str) -> Outcome {
        let (captures, reason) =
            (self.capture_of(key).into_iter().collect(), "on a capturing stream");
        self.refuse_during(captures, Status::CaptureUnsupported, format_args!("{call} {reason}"))
    }

    pub fn check_none_capturing(&mut self, context: Handle) -> Outcome {
        let own = self.streams.values().filter(|stream| stream.context == context);
        let captures = own.filter_map(|stream| Some(stream.branch.as_ref()?.capture)).collect();
        let reason = "cuCtxSynchronize while one of the context's streams is capturing";
        self.refuse_during(captures, Status::CaptureUnsupported, reason)
    }

    /// For a call that a replay would not repeat, which only a relaxed mode allows in a capture.
    pub fn check_safe(&mut self, call: &str) -> Outcome {
        let mode = THREAD_MODE.get();
        let forbids = |capture: &Capture| match capture.thread == this_thread() {
            true => mode != RELAXED && capture.mode != RELAXED,
            false => mode == GLOBAL && capture.mode == GLOBAL,
        };
        let captures = self.captures.iter().filter(|(_, capture)| forbids(capture));
        self.refuse_during(
            captures.map(|(&id, _)| id).collect(),
            Status::CaptureUnsupported,
            format_args!(
                "{call} is potentially unsafe during a capture, and the mode is not relaxed"
            ),
        )
    }

    /// Makes a node of work on a capturing stream.
    pub fn capture(&mut self, key: Handle, work: Work) -> Outcome {
        let branch = self.streams.get_mut(&key).and_then(|stream| stream.branch.as_mut());
        let Branch { capture, tips } = branch.ok_or(Status::IllegalState)?;
        let nodes = &mut self.captures.get_mut(capture).ok_or(Status::IllegalState)?.nodes;
        let dependencies = std::mem::replace(tips, [nodes.len()].into());
        nodes.push(Node { work, stream: key, dependencies });
        Ok(())
    }

    /// A stream waits for an event that was recorded at `branch`.
    pub fn join_capture(&mut self, key: Handle, branch: Branch) -> Outcome {
        let capture = branch.capture;
        ensure(
            self.captures.contains_key(&capture),
            "the event was recorded in a capture that has ended",
        )?;
        let stream = self.stream(key)?;
        if stream.context == key {
            let reason = "the legacy stream cannot join a capture";
            return Err(self.invalidate([capture], Status::CaptureImplicit, reason));
        }
        let own = stream.branch.get_or_insert_with(|| branch.clone());
        if own.capture != capture {
            let both = [own.capture, capture];
            return Err(self.invalidate(
                both,
                Status::CaptureMerge,
                "a wait would merge two captures",
            ));
        }
        own.tips.extend(branch.tips);
        Ok(())
    }

    fn close(&mut self, capture: Handle) -> Option<Capture> {
        for stream in self.streams.values_mut() {
            stream.branch.take_if(|branch| branch.capture == capture);
        }
        self.captures.remove(&capture)
    }

    /// The stream is being destroyed, so a capture that it began can never end.
    pub fn abandon_capture_of(&mut self, key: Handle) {
        let began = |capture: &Handle| self.captures[capture].origin == key;
        if let Some(capture) = self.capture_of(key).filter(began) {
            self.close(capture);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> u32 {
    entry(|| {
        ensure(mode <= RELAXED, "unknown capture mode")?;
        using(stream, |timeline, context, origin| {
            if origin == context.handle {
                return Err(
                    Status::CaptureUnsupported.because("the legacy stream cannot be captured")
                );
            }
            if timeline.capture_of(origin).is_some() {
                return Err(Status::IllegalState.because("the stream is capturing already"));
            }
            let (capture, thread) = (new_handle(), this_thread());
            timeline.stream(origin)?.branch = Some(Branch { capture, tips: BTreeSet::new() });
            let fresh = Capture { origin, thread, mode, is_invalidated: false, nodes: Vec::new() };
            timeline.captures.insert(capture, fresh);
            Ok(())
        })
    })
}

fn end(stream: Handle) -> Outcome<Handle> {
    let (context, mut timeline) = (current()?, timeline());
    let key = timeline.resolve(context, stream)?;
    let Some(Branch { capture: id, tips }) = timeline.stream(key)?.branch.clone() else {
        return Err(Status::IllegalState.because("the stream is not capturing"));
    };
    if timeline.captures[&id].origin != key {
        let reason = "a capture must end on the stream that began it";
        return Err(timeline.invalidate([id], Status::CaptureUnmatched, reason));
    }
    let capture = timeline.close(id).ok_or(Status::IllegalState)?;
    if capture.mode != RELAXED && capture.thread != this_thread() {
        return Err(Status::CaptureWrongThread.because("another thread began this capture"));
    }
    if capture.is_invalidated {
        return Err(Status::CaptureInvalidated);
    }
    if capture.has_unjoined_node(&tips) {
        return Err(
            Status::CaptureUnjoined.because("a stream has not rejoined the capture's origin")
        );
    }
    Ok(context.add(Object::Graph(Arc::new(Graph::new(capture.nodes)))))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> u32 {
    entry(|| {
        let ended = end(stream);
        give(graph, ended.unwrap_or(0)).and(ended.map(drop))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> u32 {
    cuStreamGetCaptureInfo_v2(stream, status, None, 0, 0, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: usize,
    dependencies: usize,
    dependency_count: usize,
) -> u32 {
    cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, 0, dependency_count)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v3(
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: usize,
    dependencies: usize,
    edges: usize,
    dependency_count: usize,
) -> u32 {
    entry(|| {
        let (context, mut timeline) = (current()?, timeline());
        let key = timeline.resolve(context, stream)?;
        if [graph, dependencies, edges, dependency_count] != [0; 4] {
            return Err(Status::NotSupported.because("only a capture's status and id are emulated"));
        }
        if !timeline.captures_blocking(key).is_empty() {
            return Err(Status::CaptureImplicit);
        }
        if let Some((id, capture)) = id.zip(timeline.capture_of(key)) {
            id.write(capture as u64);
        }
        give(status, timeline.status(key))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> u32 {
    entry(|| {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Status::InvalidValue)?;
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    })
}
