//! Two settings of Linux and glibc that save time and memory under full load.

#![allow(unsafe_code)]

/// Keeps this thread from taking the core of whatever woke it. Dozens of senders that each do so
/// for a single reply cost a quarter of the throughput on a busy machine. Its share of the
/// processor stays the same, and an idle core still runs it at once.
pub(crate) fn yield_to_wakers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the parameter outlives the call, which changes only the calling thread's policy.
    unsafe {
        libc::sched_setscheduler(
            0,
            libc::SCHED_BATCH,
            &libc::sched_param { sched_priority: 0 },
        );
    }
}

/// Makes all threads share one heap. glibc would give them up to eight heaps a core, and each heap
/// stays as large as the largest cycle that used it. Call this before any thread starts.
pub(crate) fn share_heaps() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes two integers, and no other thread is allocating yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
