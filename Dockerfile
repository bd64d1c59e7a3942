# The app for Functions on Container Apps, which is the one plan with GPUs. docs/deploying.md has its settings.
# Python 3.12, because the image for 3.11 is on a Debian that gets no more updates.
FROM mcr.microsoft.com/azure-functions/python:4-python3.12

ENV AzureWebJobsScriptRoot=/home/site/wwwroot \
    AzureFunctionsJobHost__Logging__Console__IsEnabled=true

WORKDIR /home/site/wwwroot

# More packages, separated by spaces. On Linux plain `torch` is the CUDA build, which brings its own libraries.
ARG REQUIREMENTS=""
COPY requirements.txt ./
# The dashboard serves two static files from uplot-python, and needs none of its dependencies.
RUN grep -v '^uplot-python' requirements.txt > /tmp/app.txt \
    && grep '^uplot-python' requirements.txt > /tmp/files-only.txt \
    && python -m pip install --no-cache-dir --requirement /tmp/app.txt $REQUIREMENTS \
    && python -m pip install --no-cache-dir --no-deps --requirement /tmp/files-only.txt

COPY . ./
