pub fn light(_name: &str) -> Option<crate::Handle> {
    None
}

pub fn is_lit(_name: &str) -> Option<bool> {
    None
}
