# In omep's checkout, with your model there as model.onnx:
#   docker build -f examples/standalone/Dockerfile -t my-model .
#   docker run --read-only my-model

FROM python:3.12-slim AS build
WORKDIR /build
COPY pyproject.toml setup.py README.md LICENSE source/
COPY omep source/omep/
RUN pip install ./source
COPY model.onnx ./
RUN mkdir out
RUN omep library -o out/libomep.so
RUN omep compile model.onnx -o out/compiled.onnx --cpu portable,host

FROM python:3.12-slim
WORKDIR /app
RUN pip install onnxruntime
COPY --from=build /build/out ./
COPY examples/standalone/run.py ./
USER nobody
CMD ["python", "run.py", "libomep.so", "compiled.onnx"]
