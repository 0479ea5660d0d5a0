//! What orders work on several streams, and the host memory that a device can reach.

use cudarc::driver::sys::CUresult::*;

use crate::harness::{Gpu, assert_fails, emulated};
use crate::queues::{Bench, Outcome, Queue, assert_races, call, make};

type Step = fn(&Bench, Queue) -> Outcome;

const PUT: Step = |bench, queue| queue.run(bench.put, bench.words, 1);
const GET: Step = |bench, queue| queue.run(bench.get, bench.words, 1);
const ADD: Step = |bench, queue| queue.run(bench.add, bench.words, 1);
const CLEAR: Step = |bench, queue| queue.clear(bench.words + 127, 1);
const COPY: Step =
    |bench, queue| call!(cuMemcpyDtoDAsync_v2(bench.words + 128, bench.words, 8, queue.0));

#[test]
fn unordered_work_on_the_same_bytes_is_named() {
    emulated(&[""], || {
        let cases = [
            (PUT, GET, ["kernel get on stream", "reads", "kernel put on stream", "which writes"]),
            (GET, ADD, ["kernel add", "atomically updates", "kernel get", "which reads"]),
            (PUT, CLEAR, ["a memset of 1 bytes", "writes", "kernel put", "which writes"]),
            (COPY, PUT, ["kernel put", "writes", "a copy of 8 bytes", "which reads"]),
        ];
        for (first, second, parts) in cases {
            let bench = Bench::new();
            first(&bench, bench.streams[0]).and(second(&bench, bench.streams[1])).unwrap();
            assert_races(&parts);
        }
    });
}

#[test]
fn reads_atomics_and_interleaved_writes_do_not_race() {
    emulated(&[""], || {
        let bench = Bench::new();
        for step in [GET, ADD] {
            bench.streams.iter().for_each(|&queue| step(&bench, queue).unwrap());
            assert_eq!(call!(cuCtxSynchronize()), Ok(()));
        }
        bench.streams[0].run(bench.put, bench.words, 2).unwrap();
        bench.streams[1].run(bench.put, bench.words + 4, 2).unwrap();
        assert_eq!(call!(cuCtxSynchronize()), Ok(()));
    });
}

#[test]
fn events_and_the_host_order_streams() {
    emulated(&[""], || {
        let orderings: [fn(Queue, Queue) -> Outcome; 5] = [
            |first, second| second.wait(first.record()),
            |first, second| {
                let between = Queue::new(1);
                between.wait(first.record()).and(second.wait(between.record()))
            },
            |first, _| first.finish(),
            |first, _| call!(cuEventSynchronize(first.record())),
            |_, _| call!(cuCtxSynchronize()),
        ];
        let bench @ Bench { streams: [first, second], .. } = &Bench::new();
        for order in orderings {
            PUT(bench, *first).and(order(*first, *second)).and(PUT(bench, *second)).unwrap();
            assert_eq!(second.finish(), Ok(()));
        }
        // An event stands for the work before it only.
        let early = first.record();
        PUT(bench, *first).and(second.wait(early)).and(PUT(bench, *second)).unwrap();
        assert_races(&[]);
    });
}

#[test]
fn the_legacy_stream_takes_turns_with_blocking_streams_only() {
    emulated(&[""], || {
        let bench = Bench::new();
        for queue in [Queue::new(0), Queue::LEGACY, Queue(2 as _), Queue::LEGACY] {
            PUT(&bench, queue).unwrap();
        }
        assert_eq!(Queue::LEGACY.finish(), Ok(()));
        PUT(&bench, Queue::LEGACY).and(PUT(&bench, bench.streams[0])).unwrap();
        assert_races(&["on the legacy stream"]);
    });
}

#[test]
fn allocations_and_frees_are_in_their_streams_order() {
    emulated(&[""], || {
        for frees in [false, true] {
            let bench @ Bench { streams: [owner, other], .. } = &Bench::new();
            let words = owner.allocate(128).unwrap();
            if frees {
                other.wait(owner.record()).unwrap();
            }
            other.run(bench.get, words, 1).and(owner.free(words)).unwrap();
            assert_races(&[
                "kernel get",
                if frees { "a free" } else { "the allocation of 128 bytes" },
            ]);
        }
    });
}

#[test]
fn work_finishes_when_it_is_asked_about_again() {
    emulated(&[""], || {
        let bench @ Bench { streams: [first, second], .. } = &Bench::new();
        assert_eq!(call!(cuStreamQuery(first.0)), Ok(()));
        PUT(bench, *first).unwrap();
        assert_fails(call!(cuStreamQuery(first.0)), CUDA_ERROR_NOT_READY, &[]);
        assert_eq!(call!(cuStreamQuery(first.0)), Ok(()));
        let event = PUT(bench, *second).map(|()| second.record()).unwrap();
        assert_fails(call!(cuEventQuery(event)), CUDA_ERROR_NOT_READY, &[]);
        assert_eq!(call!(cuEventQuery(event)), Ok(()));
        let event = PUT(bench, *first).map(|()| first.record()).unwrap();
        assert_fails(call!(cuEventQuery(event)), CUDA_ERROR_NOT_READY, &[]);
        PUT(bench, *second).unwrap();
        assert_races(&[]);
    });
}

#[test]
fn memsets_repeat_wide_elements() {
    emulated(&[""], || {
        let Bench { words, streams: [queue, _], .. } = &Bench::new();
        call!(cuMemsetD32Async(*words, 0x0102_0304, 2, queue.0)).unwrap();
        call!(cuMemsetD16Async(words + 6, 0x0506, 2, queue.0)).unwrap();
        assert_eq!(
            [0, 4, 8].map(|at| queue.read(words + at).unwrap()),
            [0x0102_0304, 0x0506_0304, 0x0506]
        );
        assert_fails(
            call!(cuMemsetD32Async(words + 2, 0, 1, queue.0)),
            CUDA_ERROR_INVALID_VALUE,
            &["misaligned"],
        );
    });
}

#[test]
fn kernels_reach_pinned_memory_within_its_bounds() {
    emulated(&[""], || {
        let bench @ Bench { streams: [queue, _], .. } = &Bench::new();
        let host = make!(cuMemHostAlloc(128, 0)).unwrap();
        let words = make!(cuMemHostGetDevicePointer_v2(host, 0)).unwrap();
        queue.run(bench.put, words, 1).and(queue.finish()).unwrap();
        // SAFETY: the allocation has 32 words.
        assert_eq!(unsafe { host.cast::<[u32; 32]>().read() }, [7; 32]);
        call!(cuMemFreeHost(host)).unwrap();
        queue.run(bench.put, words, 1).unwrap();
        assert_fails(queue.finish(), CUDA_ERROR_ILLEGAL_ADDRESS, &["use after free"]);
    });
}

#[test]
fn a_copy_to_pinned_memory_does_not_wait() {
    emulated(&[""], || {
        let bench @ Bench { streams: [first, second], .. } = &Bench::new();
        let host = make!(cuMemHostAlloc(4, 0)).unwrap();
        call!(cuMemcpyDtoHAsync_v2(host, bench.words, 4, first.0))
            .and(PUT(bench, *second))
            .unwrap();
        assert_races(&["a copy of 4 bytes"]);
    });
}

#[test]
fn ordinary_host_memory_is_reached_only_on_request() {
    emulated(&["", "HOST_MEMORY=1"], || {
        let bench @ Bench { streams: [first, second], .. } = &Bench::new();
        let mut words = [0u32; 32];
        let address = words.as_mut_ptr() as u64;
        first.run(bench.put, address, 1).unwrap();
        if std::env::var_os("SAMEBITS_EMULATED_HOST_MEMORY").is_none() {
            return assert_fails(first.finish(), CUDA_ERROR_ILLEGAL_ADDRESS, &["global overrun"]);
        }
        first.clear(address, 4).unwrap();
        assert_eq!((first.read(address + 4), &words[..2]), (Ok(7), &[0, 7][..]));
        first.run(bench.put, address, 1).and(second.clear(address, 4)).unwrap();
        assert_races(&["kernel put"]);
    });
}

#[test]
fn the_log_counts_the_bytes_that_blocks_load() {
    emulated(&["LOG=launches"], || {
        let gpu = Gpu::new();
        let source = "KERNEL twice(volatile u32* in, u32* out) { out[0] = in[threadIdx.x / 2] + in[2 * threadIdx.x]; }";
        gpu.map::<_, u32>(&gpu.kernel(source, "", "twice"), [3, 32, 0], &[0u32; 64], 1).unwrap();
        // Words 0 to 15, and the even ones from 16 to 62.
        let expected = format!(
            "twice wgmma=0 mma=0 mma_block_scale=0 cvt_fp8=0 read={} loaded={} multicast=0 bulk_store=0\n",
            3 * 40 * 4,
            3 * 64 * 4
        );
        assert_eq!(std::fs::read_to_string("launches").unwrap(), expected);
    });
}
