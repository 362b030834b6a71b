-- Deterministic synthetic data: 120 products, 160,000 orders and 20,000 reviews.
INSERT INTO shop VALUES (lower(hex(randomblob(8))));

CREATE TEMP TABLE draws AS
WITH RECURSIVE draw (n, x) AS (SELECT 1, 20011 UNION ALL SELECT n + 1, x * 48271 % 2147483647 FROM draw WHERE n < 160000)
SELECT n, x FROM draw;

WITH
    brand (b, word) AS (VALUES (0, 'Aurelo'), (1, 'Brimwick'), (2, 'Cindara'), (3, 'Dovrin'), (4, 'Embrel'),
        (5, 'Fennow'), (6, 'Glimmet'), (7, 'Halvik'), (8, 'Ivoret'), (9, 'Junova')),
    kind (k, category, word, pitch) AS (VALUES
        (0, 'music', 'Sound', 'Lossless albums and radio without adverts'),
        (1, 'video', 'Screen', 'Films and series on up to four screens'),
        (2, 'games', 'Arcade', 'A rotating shelf of games with cloud saves'),
        (3, 'learning', 'Academy', 'Short courses with marked exercises'),
        (4, 'tools', 'Studio', 'Design and editing tools with shared storage'),
        (5, 'reading', 'Shelf', 'Books, audiobooks and magazines')),
    term (t, word, months) AS (VALUES (0, 'Yearly', 12), (1, 'Quarterly', 3))
INSERT INTO products
SELECT n, brand.word || ' ' || kind.word || ' ' || term.word, category, pitch || ', for ' || months || ' months.',
    (3 + x % 9) * months * 100 - 1, 5 + x / 9 % 500
FROM draws JOIN kind ON k = (n - 1) % 6 JOIN brand ON b = ((n - 1) / 6 + k) % 10 JOIN term ON t = (n - 1) / 60
WHERE n <= 120;

INSERT INTO customers SELECT n, 'customer-' || n FROM draws WHERE n <= 20000;

-- The minimum of two random values skews the orders towards low product IDs.
INSERT INTO orders
SELECT n, id, 1 + x / 7 % 20000, 1 + x % 11 / 9, (1 + x % 11 / 9) * price_cents, (160000 - n) / 32000
FROM draws JOIN products ON id = 1 + min(x % 120, x / 120 % 120);

INSERT INTO reviews
SELECT n, 1 + x % 120, max(1 + x / 120 % 5, 1 + x / 600 % 5, 1 + x % 120 * 7 % 4) FROM draws WHERE n <= 20000;

DROP TABLE draws;
