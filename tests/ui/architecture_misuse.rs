use lora_core::architecture;

trait Architecture {}
struct Net<const N: usize>;

#[architecture]
impl Architecture for Net<0> {}

#[architecture(id = net)]
impl Architecture for Net<1> {}

#[architecture(id = "")]
impl Architecture for Net<2> {}

#[architecture(id = "net", id = "other")]
impl Architecture for Net<3> {}

#[architecture(id = "net", before = "llama")]
impl Architecture for Net<4> {}

#[architecture(id = "net", before = ["net"])]
impl Architecture for Net<5> {}

#[architecture(id = "net", after = ["llama"])]
impl Architecture for Net<6> {}

#[architecture(id = "net")]
impl Net<7> {}

#[architecture(id = "net")]
impl<T> Architecture for Vec<T> {}

#[architecture(id = "net")]
struct NotAnImpl;

fn main() {}
