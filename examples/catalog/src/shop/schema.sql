CREATE TABLE shop (id TEXT NOT NULL) STRICT;

CREATE TABLE products (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    category TEXT NOT NULL,
    description TEXT NOT NULL,
    price_cents INTEGER NOT NULL CHECK (price_cents >= 0),
    stock INTEGER NOT NULL CHECK (stock >= 0)
) STRICT;

CREATE TABLE customers (id INTEGER PRIMARY KEY, token TEXT NOT NULL UNIQUE) STRICT;

CREATE TABLE orders (
    id INTEGER PRIMARY KEY,
    product_id INTEGER NOT NULL REFERENCES products,
    customer_id INTEGER REFERENCES customers,
    quantity INTEGER NOT NULL,
    paid_cents INTEGER NOT NULL,
    -- 0 is the current season, 1 the one before.
    seasons_ago INTEGER NOT NULL
) STRICT;
CREATE INDEX orders_by_product ON orders (product_id, seasons_ago, quantity, paid_cents);
CREATE INDEX orders_by_customer ON orders (customer_id);

CREATE TABLE reviews (
    id INTEGER PRIMARY KEY,
    product_id INTEGER NOT NULL REFERENCES products,
    stars INTEGER NOT NULL
) STRICT;
CREATE INDEX reviews_by_product ON reviews (product_id, stars);
