pub fn at_abrupt_exit(_handler: extern "C" fn()) {}

#[inline]
pub fn other_threads_have_ended() -> bool {
    false
}

#[inline]
pub fn is_outside_handler() -> bool {
    false
}

pub struct StatusSource;

impl StatusSource {
    pub fn this_thread() -> Self {
        Self
    }
}
