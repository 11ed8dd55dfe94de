use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Makes a system call fail in this process from now on, as a container's profile would.
pub fn forbid(call: i64, error: i32) {
    let (rules, refusal) = ([(call, Vec::new())].into(), SeccompAction::Errno(error as u32));
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into().unwrap())
            .unwrap();
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
}
