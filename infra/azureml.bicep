// An Azure ML workspace, and a GPU cluster that has no nodes while it has no jobs.
import { roles } from 'roles.bicep'

@minLength(13)
@maxLength(13)
param suffix string
param location string
param tags object
param gpuSize string
param gpuNodes int
param gpusPerNode int
param appPrincipalId string
param insightsId string
param storeAccount string
param storeContainer string

// For jobs' code and output. It is not the app's account, which also holds the app's keys and package.
resource storage 'Microsoft.Storage/storageAccounts@2023-05-01' = {
  name: 'stml${suffix}'
  location: location
  tags: tags
  kind: 'StorageV2'
  sku: { name: 'Standard_LRS' }
  properties: {
    allowBlobPublicAccess: false
    allowSharedKeyAccess: false
    defaultToOAuthAuthentication: true
    minimumTlsVersion: 'TLS1_2'
    supportsHttpsTrafficOnly: true
  }
}

// A workspace cannot be made without one.
resource vault 'Microsoft.KeyVault/vaults@2023-07-01' = {
  name: 'kv-${suffix}'
  location: location
  tags: tags
  properties: {
    tenantId: subscription().tenantId
    sku: { family: 'A', name: 'standard' }
    enableRbacAuthorization: true
  }
}

// For the images that Azure ML builds from jobs' requirements. Left to itself it would add one, which the next
// provisioning would then try to detach.
resource registry 'Microsoft.ContainerRegistry/registries@2023-07-01' = {
  name: 'cr${suffix}'
  location: location
  tags: tags
  sku: { name: 'Basic' }
  properties: { adminUserEnabled: false }
}

// Azure gives the workspace's own identity its roles on these, and lets the cluster's pull from the registry.
resource workspace 'Microsoft.MachineLearningServices/workspaces@2024-01-01-preview' = {
  name: 'mlw-${suffix}'
  location: location
  tags: tags
  identity: { type: 'SystemAssigned' }
  properties: {
    applicationInsights: insightsId
    containerRegistry: registry.id
    keyVault: vault.id
    storageAccount: storage.id
    systemDatastoresAuthMode: 'identity'
    publicNetworkAccess: 'Enabled'
  }
}

resource cluster 'Microsoft.MachineLearningServices/workspaces/computes@2024-04-01' = {
  parent: workspace
  name: 'gpu'
  location: location
  tags: tags
  // System-assigned, so that a job signs in without being told as whom.
  identity: { type: 'SystemAssigned' }
  properties: {
    computeType: 'AmlCompute'
    disableLocalAuth: true
    properties: {
      osType: 'Linux'
      vmSize: gpuSize
      vmPriority: 'Dedicated'
      remoteLoginPortPublicAccess: 'Disabled'
      // Long enough for a run's next step to find the node of its last.
      scaleSettings: { minNodeCount: 0, maxNodeCount: gpuNodes, nodeIdleTimeBeforeScaleDown: 'PT2M' }
    }
  }
}

resource store 'Microsoft.Storage/storageAccounts/blobServices/containers@2023-05-01' existing = {
  name: '${storeAccount}/default/${storeContainer}'
}

resource appSubmitsJobs 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(workspace.id, appPrincipalId, roles.azureMLDataScientist)
  scope: workspace
  properties: {
    principalId: appPrincipalId
    principalType: 'ServicePrincipal'
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.azureMLDataScientist)
  }
}

resource appUploadsCode 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(storage.id, appPrincipalId, roles.blobDataContributor)
  scope: storage
  properties: {
    principalId: appPrincipalId
    principalType: 'ServicePrincipal'
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.blobDataContributor)
  }
}

resource clusterReadsCodeAndWritesOutput 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(storage.id, cluster.id, roles.blobDataContributor)
  scope: storage
  properties: {
    principalId: cluster.identity.principalId
    principalType: 'ServicePrincipal'
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.blobDataContributor)
  }
}

resource clusterUsesStore 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(store.id, cluster.id, roles.blobDataContributor)
  scope: store
  properties: {
    principalId: cluster.identity.principalId
    principalType: 'ServicePrincipal'
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.blobDataContributor)
  }
}

// The app cannot look this up, since listing VM sizes needs a role on the whole subscription.
var gpusBySize = {
  standard_nc4as_t4_v3: 1
  standard_nc8as_t4_v3: 1
  standard_nc16as_t4_v3: 1
  standard_nc64as_t4_v3: 4
  standard_nc24ads_a100_v4: 1
  standard_nc48ads_a100_v4: 2
  standard_nc96ads_a100_v4: 4
  standard_nc40ads_h100_v5: 1
  standard_nc80adis_h100_v5: 2
}
var gpus = gpusPerNode > 0 ? gpusPerNode : (gpusBySize[?toLower(gpuSize)] ?? 0)

output settings object = {
  STEPTRAIN_AZUREML_COMPUTE: cluster.name
  STEPTRAIN_AZUREML_GPUS_PER_NODE: gpus > 0 ? string(gpus) : ''
  STEPTRAIN_AZUREML_RESOURCE_GROUP: resourceGroup().name
  STEPTRAIN_AZUREML_SUBSCRIPTION: subscription().subscriptionId
  STEPTRAIN_AZUREML_WORKSPACE: workspace.name
}
