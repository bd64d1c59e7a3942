// The function app, on Flex Consumption. Its timeout, concurrency and queue polling are in host.json.
param suffix string
param location string
param tags object
param identityId string
param packageContainerUrl string
param maxInstances int
param memoryMB int
param alwaysReady int
@secure()
param settings object

// package.py reads it too, so the wheels are for the Python that runs them.
var runtime = loadJsonContent('runtime.json')

// Only a remote build reads this. Without it, one would install PyTorch's CUDA build.
var allSettings = union({ PIP_EXTRA_INDEX_URL: runtime.torchIndex }, settings)

resource plan 'Microsoft.Web/serverfarms@2023-12-01' = {
  name: 'plan-${suffix}'
  location: location
  tags: tags
  kind: 'functionapp'
  sku: { name: 'FC1', tier: 'FlexConsumption' }
  properties: { reserved: true }
}

resource app 'Microsoft.Web/sites@2023-12-01' = {
  name: 'steptrain-${suffix}'
  location: location
  tags: union(tags, { 'azd-service-name': 'app' })
  kind: 'functionapp,linux'
  identity: {
    type: 'UserAssigned'
    userAssignedIdentities: { '${identityId}': {} }
  }
  properties: {
    serverFarmId: plan.id
    httpsOnly: true
    siteConfig: {
      minTlsVersion: '1.2'
      appSettings: [for setting in items(allSettings): { name: setting.key, value: string(setting.value) }]
    }
    functionAppConfig: {
      runtime: { name: 'python', version: runtime.python }
      deployment: {
        storage: {
          type: 'blobContainer'
          value: packageContainerUrl
          authentication: { type: 'UserAssignedIdentity', userAssignedIdentityResourceId: identityId }
        }
      }
      scaleAndConcurrency: {
        instanceMemoryMB: memoryMB
        maximumInstanceCount: maxInstances
        alwaysReady: alwaysReady > 0 ? [{ name: 'durable', instanceCount: alwaysReady }] : []
        // Python's default is 1, so a pause that waits for its step would hold up the dashboard.
        triggers: { http: { perInstanceConcurrency: 16 } }
      }
    }
  }
}

output name string = app.name
output url string = 'https://${app.properties.defaultHostName}'
