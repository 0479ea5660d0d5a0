//! Stream capture, its refusals, and the replay of graphs.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::CUstreamCaptureMode::{self, *};
use cudarc::driver::sys::CUstreamCaptureStatus::*;
use cudarc::driver::sys::{CUgraph, CUgraphExec};

use crate::harness::{Gpu, assert_fails, emulated};
use crate::queues::{Bench, Outcome, Queue, assert_races, call, make};

impl Queue {
    fn begin(self, mode: CUstreamCaptureMode) -> Outcome {
        call!(cuStreamBeginCapture_v2(self.0, mode))
    }

    fn end(self) -> Outcome<CUgraph> {
        let mut graph = null_mut();
        call!(cuStreamEndCapture(self.0, &mut graph)).map(|()| graph)
    }

    fn capture(self, flags: u64, work: impl FnOnce() -> Outcome) -> CUgraphExec {
        let graph = self.begin(CU_STREAM_CAPTURE_MODE_GLOBAL).and(work()).and(self.end()).unwrap();
        let executable = make!(cuGraphInstantiateWithFlags(graph, flags)).unwrap();
        call!(cuGraphDestroy(graph)).map(|()| executable).unwrap()
    }

    fn replay(self, executable: CUgraphExec) -> Outcome {
        call!(cuGraphLaunch(executable, self.0))
    }
}

#[test]
fn captured_work_runs_only_when_it_is_replayed() {
    unsafe extern "C" fn double(word: *mut c_void) {
        // SAFETY: the test passes a pinned word.
        unsafe { *word.cast::<u32>() *= 2 };
    }
    emulated(&[""], || {
        let bench @ &Bench { words, streams: [queue, _], .. } = &Bench::new();
        let host = make!(cuMemHostAlloc(4, 0)).unwrap();
        queue.begin(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let (mut status, mut id, mut count) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, 0);
        call!(cuStreamGetCaptureInfo_v3(
            queue.0,
            &mut status,
            &mut id,
            null_mut(),
            null_mut(),
            null_mut(),
            null_mut()
        ))
        .unwrap();
        assert!(status == CU_STREAM_CAPTURE_STATUS_ACTIVE && id != 0);
        queue.run(bench.add, words, 1).unwrap();
        call!(cuMemcpyDtoHAsync_v2(host, words, 4, queue.0)).unwrap();
        call!(cuLaunchHostFunc(queue.0, Some(double), host)).unwrap();
        call!(cuMemcpyHtoDAsync_v2(words, host, 4, queue.0)).unwrap();
        let graph = queue.end().unwrap();
        call!(cuGraphGetNodes(graph, null_mut(), &mut count)).unwrap();
        assert_eq!((count, queue.read(words)), (4, Ok(0)));
        let executable = make!(cuGraphInstantiateWithFlags(graph, 0)).unwrap();
        // Launches of one graph follow each other on any streams.
        bench.streams[1].replay(executable).and(queue.replay(executable)).unwrap();
        assert_eq!(queue.read(words), Ok(6));
        call!(cuGraphExecDestroy(executable)).unwrap();
        assert_fails(queue.replay(executable), CUDA_ERROR_INVALID_HANDLE, &[]);
    });
}

#[test]
fn a_replay_checks_its_branches_and_other_streams() {
    emulated(&[""], || {
        for (rejoins_first, parts) in
            [(true, "kernel get on stream"), (false, "kernel put in node 1")]
        {
            let bench @ &Bench { words, streams: [main, side], .. } = &Bench::new();
            let executable = main.capture(0, || {
                side.wait(main.record()).and(side.run(bench.add, words, 1))?;
                if rejoins_first {
                    main.wait(side.record())?;
                }
                main.run(bench.put, words, 1).and(main.wait(side.record()))
            });
            main.replay(executable).and(side.run(bench.get, words, 1)).unwrap();
            assert_races(&[parts, "of a graph"]);
        }
    });
}

#[test]
fn a_graph_allocates_anew_in_each_launch() {
    emulated(&["MEMORY=512"], || {
        let bench @ &Bench { words, streams: [queue, _], .. } = &Bench::new();
        let (mut passing, mut kept) = (0, 0);
        let mut work = || {
            passing = queue.allocate(256)?;
            assert_fails(
                queue.free(words),
                CUDA_ERROR_INVALID_VALUE,
                &["only what a capture has allocated"],
            );
            queue.run(bench.put, passing, 1).and(queue.free(passing))?;
            kept = queue.allocate(128)?;
            queue.run(bench.put, kept, 1)
        };
        let (plain, freeing) = (queue.capture(0, &mut work), queue.capture(1, &mut work));
        queue.replay(freeing).and(queue.replay(freeing)).unwrap();
        assert_eq!(queue.read(kept), Ok(7));
        assert_fails(queue.read(passing), CUDA_ERROR_INVALID_VALUE, &["use after free"]);
        queue.free(kept).and(queue.replay(plain)).unwrap();
        assert_fails(queue.replay(plain), CUDA_ERROR_INVALID_VALUE, &["is not freed"]);
    });
}

#[test]
fn a_replay_of_what_is_gone_is_a_use_after_free() {
    emulated(&[""], || {
        for case in ["kernel put", "a memset", "module was unloaded"] {
            let bench @ &Bench { words, streams: [queue, _], .. } = &Bench::new();
            let executable = queue.capture(0, || match case {
                "a memset" => queue.clear(words, 4),
                _ => queue.run(bench.put, words, 1),
            });
            match case {
                "module was unloaded" => call!(cuModuleUnload(bench.module)).unwrap(),
                _ => call!(cuMemFree_v2(words)).unwrap(),
            }
            queue.replay(executable).unwrap();
            assert_fails(queue.finish(), CUDA_ERROR_ILLEGAL_ADDRESS, &["use after free", case]);
        }
    });
}

type Offence = fn(&Bench, Queue, Queue) -> Outcome;

#[test]
fn what_conflicts_with_a_capture_spoils_it_in_any_mode() {
    const UNSUPPORTED: CUresult = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    let offences: [(Offence, CUresult); 12] = [
        (|_, own, _| own.finish(), UNSUPPORTED),
        (|_, own, _| call!(cuStreamQuery(own.0)), UNSUPPORTED),
        (|_, _, _| call!(cuCtxSynchronize()), UNSUPPORTED),
        (|bench, own, _| own.read(bench.words).map(drop), UNSUPPORTED),
        (
            |bench, own, _| {
                call!(cuMemcpyHtoDAsync_v2(bench.words, c"abc".as_ptr().cast(), 4, own.0))
            },
            UNSUPPORTED,
        ),
        (|_, own, _| call!(cuEventQuery(own.record())), CUDA_ERROR_CAPTURED_EVENT),
        (|_, own, _| call!(cuEventSynchronize(own.record())), CUDA_ERROR_CAPTURED_EVENT),
        (|_, own, other| own.wait(other.record()), CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
        (|bench, _, _| Queue::LEGACY.clear(bench.words, 4), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT),
        (|_, own, _| Queue::LEGACY.wait(own.record()), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT),
        (
            |_, own, other| other.wait(own.record()).and(other.end()).map(drop),
            CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
        ),
        (
            |_, own, other| {
                other.begin(CU_STREAM_CAPTURE_MODE_RELAXED).and(own.wait(other.record()))
            },
            CUDA_ERROR_STREAM_CAPTURE_MERGE,
        ),
    ];
    emulated(&[""], || {
        let (bench, own) = (Bench::new(), Queue::new(0));
        for (offence, refusal) in offences {
            own.begin(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
            assert_fails(offence(&bench, own, bench.streams[0]), refusal, &[]);
            let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
            call!(cuStreamIsCapturing(own.0, &mut status)).unwrap();
            assert_eq!(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
            assert_fails(own.clear(bench.words, 4), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, &[]);
            assert_fails(own.end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, &[]);
        }
    });
}

#[test]
fn a_capture_begins_and_ends_by_the_rules() {
    emulated(&[""], || {
        let &Bench { words, streams: [main, side], .. } = &Bench::new();
        let mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
        assert_fails(Queue::LEGACY.begin(mode), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, &["legacy"]);
        assert_fails(main.end(), CUDA_ERROR_ILLEGAL_STATE, &["not capturing"]);
        assert_fails(
            main.begin(mode).and(main.begin(mode)),
            CUDA_ERROR_ILLEGAL_STATE,
            &["already"],
        );
        side.wait(main.record()).and(side.clear(words, 4)).unwrap();
        assert_fails(main.end(), CUDA_ERROR_STREAM_CAPTURE_UNJOINED, &["has not rejoined"]);
        main.begin(mode).unwrap();
        let ended = elsewhere(move || main.end().map(drop));
        assert_fails(ended, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, &["another thread"]);
    });
}

fn elsewhere(work: impl FnOnce() -> Outcome + Send + 'static) -> Outcome {
    let with_context = || {
        let _gpu = Gpu::new();
        work()
    };
    std::thread::spawn(with_context).join().unwrap()
}

#[test]
fn the_modes_decide_on_potentially_unsafe_calls() {
    let calls: [fn(Queue) -> Outcome; 7] = [
        |_| make!(cuMemAlloc_v2(4)).map(drop),
        |_| call!(cuMemFree_v2(0)),
        |_| make!(cuMemHostAlloc(4, 0)).map(drop),
        |other| other.finish(),
        |other| call!(cuStreamQuery(other.0)),
        |other| call!(cuEventQuery(other.record())),
        |other| other.allocate(4).map(drop),
    ];
    let [global, local, relaxed] = [
        CU_STREAM_CAPTURE_MODE_GLOBAL,
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CU_STREAM_CAPTURE_MODE_RELAXED,
    ];
    // The capture's mode, the caller's, whether the caller began the capture, and whether it may call.
    let cases = [
        (global, global, true, false),
        (local, local, true, false),
        (global, global, false, false),
        (global, local, false, true),
        (local, global, false, true),
        (global, relaxed, true, true),
        (relaxed, global, true, true),
    ];
    emulated(&[""], || {
        let &Bench { streams: [own, other], .. } = &Bench::new();
        for (of_capture, mut mode, is_here, is_allowed) in cases {
            for unsafe_call in calls {
                other.finish().and(own.begin(of_capture)).unwrap();
                let mut attempt = move || {
                    call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
                    unsafe_call(other).and(call!(cuThreadExchangeStreamCaptureMode(&mut mode)))
                };
                let outcome = if is_here { attempt() } else { elsewhere(attempt) };
                let refusal = (!is_allowed).then_some(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
                assert_eq!(
                    (outcome.err().map(|error| error.0), own.end().is_ok()),
                    (refusal, is_allowed)
                );
            }
        }
    });
}
