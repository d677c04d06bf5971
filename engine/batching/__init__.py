"""Which work shares a pass, and what is kept between passes."""
