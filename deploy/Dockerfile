# The image of an agent. `--build-arg EXTRAS=neural` makes the second image, which adds torch.
FROM python:3.11.13-slim-bookworm

ARG EXTRAS=""
# Which build of torch: cpu, one of CUDA such as cu130, or pip's default.
ARG TORCH=cpu
ARG PIP_EXTRA_INDEX_URL

# The dependencies have a layer of their own, which outlasts changes to the source.
WORKDIR /tmp/source
COPY pyproject.toml peer/provision/templates/install-torch.sh ./
RUN python -c "import sys, tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *(r for e in sys.argv[1:] for r in p['optional-dependencies'][e]), sep='\n')" \
        $EXTRAS >requirements.txt \
    && if grep -q ^torch requirements.txt; then sh install-torch.sh "$(command -v python)"; fi \
    && pip install --no-cache-dir --only-binary :all: --requirement requirements.txt
COPY README.md ./
COPY peer peer
RUN pip install --no-cache-dir --no-deps . && rm -r build ./*.egg-info

# A new volume takes its owner from the folder that it is first mounted on. With a folder for each
# member's key, even the container that issues the keys needs no root.
ARG MEMBERS=0
RUN useradd --uid 10001 --no-create-home baygo \
    && install -d -o baygo -g baygo -m 700 /state /credentials /keys/authority /keys/operator \
        $(seq -f /keys/%.0f "$MEMBERS")

USER 10001:10001
WORKDIR /etc/baygo
# glibc would give each thread an arena, and keep what each has freed.
ENV MALLOC_ARENA_MAX=2 PYTHONPATH=/etc/baygo PYTHONUNBUFFERED=1
# Metrics are read on the agent's event loop, so an answer shows that the loop is turning.
HEALTHCHECK --interval=10s --timeout=8s --start-period=120s CMD ["python", "-I", "-S", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9701); c.request('GET', '/metrics'); r = c.getresponse(); r.read(); assert r.status == 200"]
ENTRYPOINT ["baygo"]
CMD ["--help"]
