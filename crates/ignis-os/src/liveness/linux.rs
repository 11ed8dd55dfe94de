pub fn create(_name: &str) -> Option<crate::Handle> {
    None
}

pub fn exists(_name: &str) -> Option<bool> {
    None
}
