pub fn create(_name: &str) -> Option<crate::Handle> {
    None
}

#[derive(Debug)]
pub enum Watch {}

impl Watch {
    pub fn has_ended(&self) -> bool {
        match *self {}
    }
}

pub fn watch_event(_name: String) -> Option<Watch> {
    None
}

pub fn watch_process(_id: u32) -> Option<Watch> {
    None
}
