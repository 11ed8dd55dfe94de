//! What must not compile. Each case is built twice: without its last statement it must compile, so
//! that statement is the reason why it does not.

macro_rules! cases {
    ($($name:ident $code:ident { $($allowed:tt)* } { $($forbidden:tt)* })*) => {$(
        #[doc = cases!(@ "no_run", $($allowed)*)]
        #[doc = cases!(@ concat!("compile_fail,", stringify!($code)), $($allowed)* $($forbidden)*)]
        mod $name {}
    )*};
    (@ $mode:expr, $($body:tt)*) => {
        concat!(
            "```", $mode, "\n#![forbid(unsafe_code)] use ignis_rdma::*;\n",
            "fn case(adapter: Adapter, qp: QueuePair, cq: CompletionQueue, region: MemoryRegion, ",
            "mut buffer: Buffer, remote: RemoteRegion) -> Result<()> {\n",
            stringify!($($body)*), "\nOk(()) }\n```\n",
        )
    };
}

cases! {
    reading_a_posted_buffer E0382 { qp.receive(buffer, 1)?; } { let _byte = buffer[0]; }
    writing_a_posted_buffer E0382 { qp.write(buffer, remote, 1)?; } { buffer[0] = 1; }
    posting_a_buffer_twice E0382 { qp.read(buffer, remote, 1)?; } { qp.send(buffer, 2)?; }
    keeping_a_slice_across_a_post E0505 { let bytes = &buffer[..]; qp.receive(buffer, 1)?; } { let _byte = bytes[0]; }
    using_a_buffer_after_a_timeout E0382 {
        qp.receive(buffer, 1)?;
        let _ = cq.wait(std::time::Duration::ZERO);
    } { drop(buffer); }
    using_a_buffer_after_forgetting_its_queue E0382 { qp.receive(buffer, 1)?; std::mem::forget(qp); } { drop(buffer); }
    posting_a_borrowed_buffer E0277 { let lent = &mut buffer; } { qp.receive(lent, 1)?; }
    copying_a_buffer E0277 { fn copy(_: impl Clone) {} copy(region.span(..)?); } { copy(buffer); }
    registering_borrowed_memory E0597 { let mut bytes = [0u8; 8]; } { adapter.register_memory(&mut bytes[..], Access::LOCAL)?; }
    freeing_registered_memory E0382 {
        let mut memory = PinnedMemory::new(8)?;
        adapter.register_memory(memory, Access::REMOTE_WRITE)?;
    } { memory.free(); }
    registering_memory_with_invalid_bit_patterns E0277 { let flags = vec![true]; } { adapter.register_memory(flags, Access::REMOTE_WRITE)?; }
    a_slice_of_a_region E0308 { let exposed = &region; } { let _bytes: &[u8] = exposed; }
    a_slice_of_a_span E0308 { let span = &region.span(..)?; } { let _bytes: &[u8] = span; }
    using_a_deregistered_region E0382 { region.deregister()?; } { region.remote()?; }
    raw_memory_without_unsafe E0133 { let start = buffer.as_mut_ptr(); } { RawMemory::new(start, 8); }
    a_memory_type_of_ones_own E0277 { struct Mine; } { impl Memory for Mine {} }
}
