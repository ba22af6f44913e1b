# "local-debian" is the name that `vmfork serve --image` was given.
FROM local-debian
WORKDIR /app
COPY numbers.txt .
